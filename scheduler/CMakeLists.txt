# A library for each layer, from the bottom up. Each uses only those before it.
troupe_library(core
  SOURCES core/attempts.c core/avoidance.c core/blame.c core/cancellation.c core/capacity.c core/core.c
          core/elastic_commands.c core/explain.c core/fair_share.c core/group.c core/lifecycle.c core/limits.c
          core/nodes.c core/partitions.c core/preempt.c core/programs.c core/queue.c core/stalls.c core/stragglers.c
          core/training.c
  USES base)

troupe_library(scheduler_storage
  SOURCES storage/checkpoint_dir.c storage/checkpoints.c storage/encryption.c storage/history.c storage/identity.c
          storage/io_pool.c storage/io_queue.c storage/job_files.c storage/log_times.c storage/logs.c
          storage/original.c storage/results.c storage/schema.c storage/statement.c storage/store.c
  USES client PkgConfig::crypto PkgConfig::sqlite)

troupe_library(scheduler_state
  SOURCES state/demand.c state/failure.c state/job.c state/last_output.c state/lease.c state/link.c state/node.c
          state/owner.c state/state.c state/token.c
  USES core scheduler_storage)

troupe_library(scheduler_dispatch
  SOURCES dispatch/actor_orders.c dispatch/info.c dispatch/journals.c dispatch/membership.c dispatch/node_info.c
          dispatch/node_orders.c dispatch/subscribers.c
  USES scheduler_state)

troupe_library(scheduler_driver
  SOURCES driver/decide.c driver/dependencies.c driver/finalize.c driver/persistence.c driver/time_limits.c
  USES scheduler_dispatch)

troupe_library(scheduler_service
  SOURCES service/access.c service/actors.c service/admission.c service/attachments.c service/checkpoint_returns.c
          service/controls.c service/downloads.c service/hosting.c service/kernels.c service/leases.c
          service/listings.c service/nodes.c service/owner_rules.c service/owners.c service/reports.c
          service/request.c service/reruns.c service/retention.c service/returns.c service/routes.c
          service/submissions.c service/subscriptions.c service/transfer.c service/uploads.c service/validation.c
          service/python_actors.c
  USES scheduler_driver)

troupe_library(scheduler SOURCES scheduler.c USES scheduler_service)

troupe_library(dashboard
  SOURCES dashboard/curve.c dashboard/differences.c dashboard/json_values.c dashboard/metrics.c dashboard/page.c
          dashboard/series.c dashboard/server.c dashboard/views.c
  USES scheduler_storage PkgConfig::http)
file(GLOB page_parts CONFIGURE_DEPENDS dashboard/page/*)
set_source_files_properties(dashboard/page.c PROPERTIES
  OBJECT_DEPENDS "${page_parts}" COMPILE_DEFINITIONS PAGE_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/dashboard/page")
