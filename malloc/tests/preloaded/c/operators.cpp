// Every form of new and delete. With REPLACES, the program has its own plain and aligned forms.
#include "cases.h"

#include <exception>
#include <new>
#include <string>
#include <sys/resource.h>

using std::nothrow;
static const std::align_val_t ALIGN{256};
static const size_t TOO_MUCH = size_t(1) << 60;
static int calls;

#ifdef REPLACES
// These hand out addresses that only they can free.
void *operator new(size_t size) { return calls++, (char *)malloc(size + 16) + 16; }
void *operator new(size_t size, std::align_val_t) { return calls++, (char *)memalign(256, size + 256) + 256; }
void operator delete(void *object) noexcept { calls++, free((char *)object - 16); }
void operator delete(void *object, std::align_val_t align) noexcept { calls++, free((char *)object - size_t(align)); }
#endif

static void *checked(void *object, size_t size, size_t align) {
    CHECK(object && uintptr_t(object) % align == 0);
    return memset(object, 1, size);
}

#define FORMS(NEW, DELETE, size)                                                                     \
    operator DELETE(checked(operator NEW(size), size, 16));                                          \
    operator DELETE(checked(operator NEW(size), size, 16), size);                                    \
    operator DELETE(checked(operator NEW(size, nothrow), size, 16), nothrow);                        \
    operator DELETE(checked(operator NEW(size, ALIGN), size, 256), ALIGN);                           \
    operator DELETE(checked(operator NEW(size, ALIGN), size, 256), size, ALIGN);                     \
    operator DELETE(checked(operator NEW(size, ALIGN, nothrow), size, 256), ALIGN, nothrow);

static void forms() {
    static const size_t sizes[] = {0, 24, 5000, 3 * MIB};
    for (size_t size : sizes) {
        FORMS(new, delete, size)
        FORMS(new[], delete[], size)
    }
#ifdef REPLACES
    CHECK(calls == 4 * 2 * 6 * 2);
#else
    operator delete(nullptr), operator delete[](nullptr, 8);
    CHECK(counters().in_use < MIB);
#endif
}

template <class Call> static bool throws(Call call) {
    try {
        return call(), false;
    } catch (const std::bad_alloc &) {
        return true;
    }
}

static int live_exceptions;
struct Refusal : std::bad_alloc {
    Refusal() { live_exceptions++; }
    ~Refusal() { live_exceptions--; }
};

static void all_fail() {
    CHECK(throws([] { return operator new(TOO_MUCH); }) && throws([] { return operator new[](TOO_MUCH); }));
    CHECK(throws([] { return operator new(TOO_MUCH, ALIGN); }) && throws([] { return operator new[](TOO_MUCH, ALIGN); }));
    CHECK(!operator new(TOO_MUCH, nothrow) && !operator new[](TOO_MUCH, nothrow));
    CHECK(!operator new(TOO_MUCH, ALIGN, nothrow) && !operator new[](TOO_MUCH, ALIGN, nothrow));
    CHECK(live_exceptions == 0 && std::uncaught_exceptions() == 0 && !std::current_exception());
}

extern "C" void failures() {
    all_fail();
    CHECK(throws([] { return operator new(8, std::align_val_t(48)); }));
    std::set_new_handler([] { calls++, throw Refusal(); });
    all_fail();
    CHECK(calls == 8);
    std::set_new_handler([] { if (++calls == 11) std::set_new_handler(nullptr); });
    CHECK(throws([] { return operator new(TOO_MUCH); }) && calls == 11);
}

// The C++ library frees what this file's code has allocated, and the other way round.
extern "C" void mixes_with_the_library() {
    std::string text(100, 'a');
    text.append(MIB, 'b'), text.shrink_to_fit();
    CHECK(text.size() == MIB + 100);
    FORMS(new, delete, 100)
    free(operator new(100)), free(operator new(100, ALIGN)), operator delete(malloc(100));
}

static void handler_makes_room() {
    static void *spare = operator new(200 * MIB);
    rlim_t most = (figure("/proc/self/status", "VmSize:") << 10) + 32 * MIB;
    rlimit limit = {most, most};
    CHECK(setrlimit(RLIMIT_AS, &limit) == 0);
    std::set_new_handler([] { calls++, operator delete(spare), std::set_new_handler(nullptr); });
    CHECK(operator new(150 * MIB, nothrow) && calls == 1);
}

MAIN(CASE(forms) CASE(failures) CASE(handler_makes_room))
