troupe_library(commands
  SOURCES check.c command.c control.c daemons.c doctor.c evaluate.c generate.c predict.c trained.c follow.c internal.c listing.c local.c plugin.c preflight.c
          progress.c remote.c run.c submit.c
  USES client node scheduler train)

add_executable(troupe main.c)
target_link_libraries(troupe PRIVATE commands)
set_target_properties(troupe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_dependencies(troupe stock_plugins)
