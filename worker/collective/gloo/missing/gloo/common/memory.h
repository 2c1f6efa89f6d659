/* Gloo's tcp/pair.h includes this header, which Debian's package leaves out. These declarations only let that
 * one compile: Gloo allocates every pair, and the members that mesh.cc uses lie before any of these types. */
#pragma once

namespace gloo
{
template <typename T> class NonOwningPtr;
template <typename T> class WeakNonOwningPtr
{
};
} // namespace gloo
