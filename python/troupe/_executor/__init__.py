"""The side that runs in a worker, as the guest of worker/model/guest.h."""
