troupe_library(base
  SOURCES account.c backtrace.c cgroup.c crash_context.c error.c event_count.c file.c folder.c machine.c memory.c network.c
          path.c plugin_search.c process.c procfs.c random.c scalar.c signals.c spelling.c spool.c string_list.c string_map.c
          supervisor.c text.c tree.c
  USES Threads::Threads m)

troupe_library(stack_trace SOURCES stack_trace.c USES base PkgConfig::dw)
