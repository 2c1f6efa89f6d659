troupe_library(commands
  SOURCES actor.c check.c command.c commands.c control.c daemons.c dashboard.c doctor.c entry.c evaluate.c follow.c
          generate.c internal.c listing.c local.c manual.c plugin.c predict.c preflight.c progress.c remote.c resume.c
          run.c submit.c trace.c trained.c unlaunched.c
  USES client dashboard node scheduler loop)

add_executable(troupe main.c)
target_link_libraries(troupe PRIVATE commands)
set_target_properties(troupe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_dependencies(troupe stock_plugins executor python_engine)

add_library(executor MODULE host.c ${PROJECT_SOURCE_DIR}/worker/python/scene.c)
target_link_libraries(executor PRIVATE commands)
set_target_properties(executor PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/troupe)
