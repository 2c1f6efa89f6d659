/* An agent that runs as root runs each named owner's jobs as a Unix user of their own. That is the one that
 * an administrator has given the owner, or else a user id that no account has, with a home in the work
 * folder.
 *
 * The job's folders belong to that user, and the thread that fills them and writes them back has only that
 * user's rights there. The jobs of the cluster's own token run as the agent does. */
#pragma once

#include "base/account.h"
#include "worker/node/agent.h"
#include "worker/node/work_folder.h"

/* Keeps the files that the agent was started with from reaching any job. */
void isolation_prepare(void);

/* Leaves *out zeroed if the job runs as the agent does. The caller calls account_free, even after a failure.
 */
enum status isolation_choose_account(const struct agent_settings *node, const struct work_folder *work,
                                     const JobOwner *owner, struct account *out, struct error *err);

/* Appends the changes that such a user needs to the agent's environment. */
void isolation_describe(const struct account *account, struct strings *env);

/* Says as whom something failed. Accepts a NULL account. */
void isolation_advise(const struct account *account, struct error *err);
