/* libFuzzer's entry point. CMake builds this once for each reader, naming its function in PROPERTY. */
#include "tests/fuzz/properties.h"

int LLVMFuzzerTestOneInput(const unsigned char *bytes, size_t size);

int LLVMFuzzerTestOneInput(const unsigned char *bytes, size_t size)
{
    PROPERTY(bytes, size);
    return 0;
}
