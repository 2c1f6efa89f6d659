troupe_library(core
  SOURCES core/core.c core/group.c core/life.c core/preempt.c core/queue.c core/room.c core/training.c
  USES base)

troupe_library(scheduler
  SOURCES actors.c admission.c checkpoints.c clients.c driver.c followers.c identity.c info.c ledger.c membership.c
          nodes.c orders.c owners.c results.c scheduler.c store.c transfers.c
  USES client core PkgConfig::crypto PkgConfig::sqlite)
