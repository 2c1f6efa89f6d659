/* The simulation's settings, its sticky error, and how it ends a process that has broken a rule. */
#include "tests/gpu/sim/sim.h"

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <unistd.h>

static std::atomic<bool> has_faulted;

void sim::die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("simulated CUDA: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    va_end(arguments);
    abort();
}

long sim::setting(const char *name, long fallback)
{
    const char *value = getenv(name);
    return value ? strtol(value, nullptr, 10) : fallback;
}

bool sim::is_dry()
{
    static const bool is_set = setting("SIM_DRY", 0) != 0;
    return is_set;
}

bool sim::is_eager()
{
    static const bool is_set = setting("SIM_EAGER", 0) != 0;
    return is_set;
}

bool sim::may_strike()
{
    const char *token = getenv("SIM_ONCE");
    return !token || unlink(token) == 0;
}

bool sim::is_hung()
{
    return has_faulted && setting("SIM_HANG", 0);
}

cudaError_t sim::begin_call()
{
    static const long faulty_call = setting("SIM_FAULT", 0);
    static std::atomic<long> calls;
    if (++calls == faulty_call && may_strike())
        has_faulted = true;
    return has_faulted && !is_hung() ? cudaErrorECCUncorrectable : cudaSuccess;
}

/* For a test program, which finds it by name. */
extern "C" __attribute__((visibility("default"))) void sim_strike_fault()
{
    has_faulted = true;
}

/* Every error but a sticky one is returned only by the call that it concerns. */
cudaError_t cudaGetLastError()
{
    return sim::begin_call();
}

const char *cudaGetErrorString(cudaError_t error)
{
    return error == cudaErrorNoDevice           ? "no CUDA-capable device is detected"
           : error == cudaErrorECCUncorrectable ? "uncorrectable ECC error encountered"
                                                : "a simulated error";
}
