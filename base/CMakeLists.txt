troupe_library(base
  SOURCES beacon.c cgroup.c error.c file.c machine.c memory.c network.c process.c procfs.c random.c scalar.c signals.c spelling.c spool.c
          string_list.c string_map.c text.c tree.c crash_context.c
  USES Threads::Threads m)
