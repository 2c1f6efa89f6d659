troupe_library(loader
  SOURCES loader/kind.c loader/options.c loader/plugin.c loader/table.c loader/verdict.c
  USES base ${CMAKE_DL_LIBS})

troupe_plugin(mlp models/mlp.c ${PROJECT_BINARY_DIR}/lib/troupe/models)
troupe_plugin(epoch_stats callbacks/epoch_stats.c ${PROJECT_BINARY_DIR}/lib/troupe/callbacks)
add_custom_target(stock_plugins DEPENDS mlp epoch_stats)
