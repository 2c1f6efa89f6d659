troupe_library(commands
  SOURCES actor.c allocation.c arrays.c backtrace.c check.c checkpoint.c command.c commands.c control.c daemons.c dashboard.c
          doctor.c entry.c evaluate.c follow.c generate.c gpu_check.c internal.c job_names.c jobs.c local.c logs.c
          manual.c nodes.c own_cluster.c owners.c plugin.c plugin_new.c plugin_outcome.c plugin_test.c predict.c preflight.c
          progress.c remote.c requeue.c requirements.c rerun.c
          resume.c run.c run_checks.c slurm.c status.c submit.c table.c trace.c trained.c tune.c unlaunched.c
  USES client dashboard node scheduler loop)

add_executable(troupe main.c)
target_link_libraries(troupe PRIVATE commands)
set_target_properties(troupe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_dependencies(troupe stock_plugins python_engine python_remote)
