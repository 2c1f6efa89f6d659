TROUPE ?= @TROUPE@
TROUPE_INCLUDE ?= @INCLUDE@
CFLAGS ?= -O2 -g -Wall -Wextra
SANITIZERS = -fsanitize=address,undefined -fno-sanitize-recover=all

# The callback's options, for the two tests
OPTIONS = target=0.1

lib@NAME@.so: @NAME@.c
	$(CC) $(CFLAGS) -shared -fPIC -I "$(TROUPE_INCLUDE)" $< -o $@

run: lib@NAME@.so
	"$(TROUPE)" run job.yaml

test: lib@NAME@.so
	"$(TROUPE)" plugin test ./$< $(OPTIONS)

# troupe is not built with the sanitizers, so their library must be loaded first.
sanitize: @NAME@.c
	mkdir -p sanitized
	gcc -O1 -g $(SANITIZERS) -shared -fPIC -I "$(TROUPE_INCLUDE)" $< -o sanitized/lib@NAME@.so
	LD_PRELOAD=$$(gcc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 \
	    "$(TROUPE)" plugin test sanitized/lib@NAME@.so $(OPTIONS)

.PHONY: run test sanitize
