/* The signature guard: machinery that plugin authors need not read.
 *
 * An argument list is spelt once, as TROUPE_ARGS_<FORM>, and TROUPE_FORMS_<hook> lists the forms that
 * a hook accepts. Both the C type and the text that the loader compares are made from those tokens,
 * and the text is chosen by the function's real type, so the two cannot disagree. */
#ifndef TROUPE_SIGNATURE_H
#define TROUPE_SIGNATURE_H

/* clang-format off */
#define TROUPE_QUOTE_(...) #__VA_ARGS__
#define TROUPE_TEXT_(arguments) "troupe_status " TROUPE_QUOTE_(arguments)
#define TROUPE_LIST_(hook, form) " [" TROUPE_TEXT_(TROUPE_ARGS_##form) "]"
#define TROUPE_EXPECTED_(hook) TROUPE_FORMS_##hook(TROUPE_LIST_, hook)

/* These make a misspelt hook an undeclared name. Their values never cross the ABI. */
#define TROUPE_ID_(hook) TROUPE_ID_##hook,

#ifndef __cplusplus

#define TROUPE_EXTERN_ extern
#define TROUPE_DECLARE_HOOKS_(HOOKS) enum { HOOKS(TROUPE_ID_) };
#define TROUPE_ACCEPT_(hook, form) , troupe_status (*) TROUPE_ARGS_##form : 1
#define TROUPE_SELECT_(hook, form) , troupe_status (*) TROUPE_ARGS_##form : TROUPE_TEXT_(TROUPE_ARGS_##form)

/* A function declared with empty parentheses is compatible with nearly every prototype. Only such a
 * function can also match this decoy. */
struct troupe_decoy_;
#define TROUPE_HAS_PROTOTYPE_(function) \
    _Generic(&function, troupe_status (*)(struct troupe_decoy_ *): 0, default: 1)

/* The assertion names the hook and the expected forms. The last _Generic has no default on purpose:
 * its error makes the compiler print the type found. Taking the address also rejects a cast. */
#define TROUPE_SIGNATURE_(hook, function) \
    &(0 * sizeof(struct { \
        _Static_assert(TROUPE_HAS_PROTOTYPE_(function), \
                       "hook " #hook ": " #function " must declare its parameters"); \
        _Static_assert(_Generic(&function TROUPE_FORMS_##hook(TROUPE_ACCEPT_, hook), default: 0), \
                       "hook " #hook ": " #function " must be one of" TROUPE_EXPECTED_(hook)); \
        char unused; \
    }))[_Generic(&function TROUPE_FORMS_##hook(TROUPE_SELECT_, hook))]

#else

#define TROUPE_EXTERN_ extern "C"

/* Drops noexcept, which is part of the type from C++17 on. */
template <class F> struct troupe_plain_ { using type = F; };
#ifdef __cpp_noexcept_function_type
template <class R, class... A> struct troupe_plain_<R (*)(A...) noexcept> { using type = R (*)(A...); };
#endif

/* Specialisations, not overloads: -fpermissive lets a bad overload through. */
#define TROUPE_SELECT_(hook, form) \
    template <> struct troupe_hook_##hook<troupe_status (*) TROUPE_ARGS_##form> { \
        static constexpr const char *text() { return TROUPE_TEXT_(TROUPE_ARGS_##form); } \
    };
#define TROUPE_DECLARE_(hook) \
    template <class Found> struct troupe_hook_##hook { \
        static_assert(sizeof(Found) == 0, "hook " #hook " must be one of" TROUPE_EXPECTED_(hook)); \
        static constexpr const char *text() { return ""; } \
    }; \
    TROUPE_FORMS_##hook(TROUPE_SELECT_, hook)
#define TROUPE_DECLARE_HOOKS_(HOOKS) enum { HOOKS(TROUPE_ID_) }; HOOKS(TROUPE_DECLARE_)
#define TROUPE_SIGNATURE_(hook, function) troupe_hook_##hook<troupe_plain_<decltype(&function)>::type>::text()

#endif
/* clang-format on */

#endif
