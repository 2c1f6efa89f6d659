troupe_library(base
  SOURCES beacon.c error.c file.c machine.c memory.c network.c process.c random.c scalar.c signals.c spelling.c spool.c string_list.c text.c
          whereabouts.c
  USES Threads::Threads m)
