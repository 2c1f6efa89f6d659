/* Submits a job once for each learning rate, and says which did best. usage: sweep JOB.yaml RATE... */
#include <troupe/cluster.h>

#include <math.h>
#include <stdio.h>

enum { MAX_RATES = 64 };

static troupe_status sweep(troupe_cluster *cluster, const char *file, char **rates, int count)
{
    troupe_id jobs[MAX_RATES];
    for (int i = 0; i < count; i++) {
        char setting[64];
        snprintf(setting, sizeof setting, "optimizer.lr=%s", rates[i]);
        if (troupe_submit(cluster, file, (const char *[]){setting, NULL}, &jobs[i]) != TROUPE_OK)
            return TROUPE_FAILED;
    }

    const char *best = NULL;
    double least = INFINITY;
    for (int i = 0; i < count; i++) {
        double loss;
        if (troupe_wait(cluster, jobs[i], TROUPE_FOR_EVER) != TROUPE_OK ||
            troupe_figure(cluster, jobs[i], "val_loss", &loss) != TROUPE_OK) {
            printf("lr %s: job %u: %s\n", rates[i], jobs[i], troupe_error(cluster));
            continue;
        }
        printf("lr %s: job %u: val_loss %.4f\n", rates[i], jobs[i], loss);
        best = loss < least ? rates[i] : best;
        least = loss < least ? loss : least;
    }
    if (best)
        printf("best: %s\n", best);
    return best ? TROUPE_OK : TROUPE_FAILED;
}

int main(int argc, char **argv)
{
    char error[1024] = "usage: sweep JOB.yaml RATE...";
    troupe_cluster *cluster =
        argc > 2 && argc - 2 <= MAX_RATES ? troupe_connect(NULL, error, sizeof error) : NULL;
    if (!cluster) {
        fprintf(stderr, "%s\n", error);
        return 2;
    }

    troupe_status status = sweep(cluster, argv[1], argv + 2, argc - 2);
    if (status != TROUPE_OK)
        fprintf(stderr, "%s\n", troupe_error(cluster));
    troupe_disconnect(cluster);
    return status != TROUPE_OK;
}
