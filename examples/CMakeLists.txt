troupe_plugin(good_enough callback/good_enough.c ${CMAKE_CURRENT_BINARY_DIR})
