troupe_library(loader
  SOURCES loader/kind.c loader/options.c loader/plugin.c loader/table.c loader/call_result.c loader/callback.c
  USES base ${CMAKE_DL_LIBS})

add_custom_target(stock_plugins)
foreach(source models/gpt2 models/mlp callbacks/best_model callbacks/csv_logger callbacks/early_stopping callbacks/ema
        callbacks/epoch_stats callbacks/grad_norms callbacks/tensorboard testing/disturb)
  get_filename_component(name ${source} NAME)
  get_filename_component(kind ${source} DIRECTORY)
  troupe_plugin(${name} ${source}.c ${PROJECT_BINARY_DIR}/lib/troupe/${kind})
  add_dependencies(stock_plugins ${name})
endforeach()

# What `troupe plugin new` copies, laid out as when installed.
file(GLOB public_headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/troupe/*.h)
foreach(header ${public_headers})
  get_filename_component(name ${header} NAME)
  configure_file(${header} ${PROJECT_BINARY_DIR}/include/troupe/${name} COPYONLY)
endforeach()
foreach(name Makefile job.yaml plugin.c)
  configure_file(template/${name} ${PROJECT_BINARY_DIR}/share/troupe/template/${name} COPYONLY)
endforeach()
