// Halves the learning rate when the validation loss has not fallen for `patience` epochs.
#include <troupe/callback.h>

#include <cstring>
#include <limits>
#include <new>

namespace
{

struct Plateau {
    int64_t patience = 0;
    struct {
        double best = std::numeric_limits<double>::infinity();
        int64_t idle_epochs = 0;
    } saved;
};

troupe_status create(void **self, troupe_options *options)
{
    *self = new (std::nothrow) Plateau{troupe_option_integer(options, "patience", 2, 1, 1000), {}};
    return *self ? TROUPE_OK : troupe_fail(options, "out of memory");
}

troupe_status destroy(void *self)
{
    delete static_cast<Plateau *>(self);
    return TROUPE_OK;
}

troupe_status judge(void *self, troupe_trainer *trainer)
{
    auto &[patience, saved] = *static_cast<Plateau *>(self);
    double loss = 0;
    if (!troupe_metric(trainer, "val_loss", &loss))
        return troupe_fail(trainer, "it needs data.val");

    if (loss < saved.best) {
        saved = {loss, 0};
    } else if (++saved.idle_epochs == patience) {
        troupe_set_learning_rate(trainer, troupe_learning_rate(trainer) / 2);
        saved.idle_epochs = 0;
    }
    return TROUPE_OK;
}

troupe_status save(void *self, troupe_trainer *trainer)
{
    troupe_save_state(trainer, &static_cast<Plateau *>(self)->saved, sizeof(Plateau::saved));
    return TROUPE_OK;
}

troupe_status load(void *self, troupe_trainer *trainer, const void *state, size_t size)
{
    if (size != sizeof(Plateau::saved))
        return troupe_fail(trainer, "the checkpoint's state is not this plugin's");
    std::memcpy(&static_cast<Plateau *>(self)->saved, state, size);
    return TROUPE_OK;
}

} // namespace

TROUPE_CALLBACK("plateau", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
                TROUPE_HOOK(on_train_epoch_end, judge), TROUPE_HOOK(on_save_checkpoint, save),
                TROUPE_HOOK(on_load_checkpoint, load));
