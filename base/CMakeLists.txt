troupe_library(base
  SOURCES beacon.c error.c file.c machine.c memory.c process.c random.c scalar.c signals.c spelling.c text.c
  USES Threads::Threads m)
set_target_properties(base PROPERTIES POSITION_INDEPENDENT_CODE ON) # the CUDA module has a copy
