// It never names std::bad_alloc, so a static libstdc++ leaves that class out.
#include "cases.h"

#include <exception>
#include <new>

extern "C" void catches_by_the_base() {
    try {
        CHECK(!operator new(size_t(1) << 60));
        CHECK(!"it returned");
    } catch (const std::exception &error) {
        CHECK(!strcmp(error.what(), "std::bad_alloc"));
    }
}

MAIN(CASE(catches_by_the_base))
