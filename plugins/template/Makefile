TROUPE ?= @TROUPE@
TROUPE_INCLUDE ?= @INCLUDE@
CFLAGS ?= -O2 -g -Wall -Wextra

lib@NAME@.so: @NAME@.c
	$(CC) $(CFLAGS) -shared -fPIC -I "$(TROUPE_INCLUDE)" $< -o $@

run: lib@NAME@.so
	"$(TROUPE)" run job.yaml

.PHONY: run
