add_executable(troupe check.c command.c doctor.c internal.c local.c main.c preflight.c progress.c run.c)
target_link_libraries(troupe PRIVATE client node scheduler train)
set_target_properties(troupe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_dependencies(troupe stock_plugins)
