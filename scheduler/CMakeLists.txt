troupe_library(core SOURCES core/core.c core/placement.c USES base)

troupe_library(scheduler
  SOURCES actors.c clients.c driver.c nodes.c record.c results.c scheduler.c
  USES core job transport PkgConfig::jansson)
