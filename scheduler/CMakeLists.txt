troupe_library(core
  SOURCES core/capacity.c core/core.c core/group.c core/lifecycle.c core/preempt.c core/queue.c core/training.c
  USES base)

troupe_library(scheduler
  SOURCES actors.c admission.c checkpoint_dir.c checkpoints.c clients.c downloads.c driver.c followers.c
          identity.c info.c job_files.c ledger.c logs.c membership.c nodes.c orders.c owners.c results.c retention.c
          scheduler.c store.c submissions.c transfers.c
  USES client core PkgConfig::crypto PkgConfig::sqlite)

troupe_library(dashboard
  SOURCES dashboard/curve.c dashboard/metrics.c dashboard/page.c dashboard/server.c dashboard/views.c
  USES scheduler PkgConfig::http)
file(GLOB page_parts CONFIGURE_DEPENDS dashboard/page/*)
set_source_files_properties(dashboard/page.c PROPERTIES
  OBJECT_DEPENDS "${page_parts}" COMPILE_DEFINITIONS PAGE_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/dashboard/page")
