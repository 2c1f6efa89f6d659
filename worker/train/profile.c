#include "worker/train/profile.h"

#include "base/clock.h"
#include "base/fault.h"

const char *phase_name(enum phase phase)
{
    static const char *const names[PHASE_COUNT] = {"between",   "data",       "forward",    "backward",
                                                   "reduce",    "vote",       "update",     "gather",
                                                   "callbacks", "validation", "checkpoint", "regroup"};
    return names[phase];
}

void profile_begin_step(struct profile *profile, int64_t step)
{
    profile->steps++;
    profile->step = step;
    FAULT_STEP(step);
}

void profile_enter(struct profile *profile, enum phase phase)
{
    int64_t now = clock_nanoseconds();
    profile->nanoseconds[profile->phase] += now - profile->entered;
    atomic_store_explicit(&profile->entered, now, memory_order_relaxed);
    atomic_store_explicit(&profile->phase, phase, memory_order_relaxed);
    FAULT_POINT(phase_name(phase));
}

void profile_publish(const struct profile *profile, size_t rank, struct actor *actor)
{
    ProfileRecord report = PROFILE_RECORD__INIT;
    PhaseRecord phases[PHASE_COUNT], *pointers[PHASE_COUNT];
    for (enum phase phase = PHASE_DATA; phase <= PHASE_CALLBACKS; phase++) {
        phase_record__init(&phases[phase]);
        phases[phase].name = (char *)phase_name(phase);
        phases[phase].seconds = (double)profile->nanoseconds[phase] / 1e9;
        pointers[report.n_phases++] = &phases[phase];
    }

    report.rank = (int64_t)rank;
    report.steps = profile->steps;
    report.phases = pointers;
    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_PROFILE;
    record.profile = &report;
    record.time = clock_unix_microseconds();
    actor_publish(actor, &record);
}
