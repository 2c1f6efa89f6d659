foreach(source actors/counter.c actors/parameter_server.c callback/count_inputs.c callback/good_enough.c
        callback/plateau.cc model/residual.c)
  get_filename_component(name ${source} NAME_WE)
  troupe_plugin(${name} ${source} ${CMAKE_CURRENT_BINARY_DIR})
endforeach()

foreach(name count descend sweep)
  add_executable(${name} actors/${name}.c)
  target_link_libraries(${name} PRIVATE troupe_client)
endforeach()
