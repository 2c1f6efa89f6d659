/* The release, which CMake also reads from here. */
#pragma once

#define TROUPE_VERSION "0.1.0"
