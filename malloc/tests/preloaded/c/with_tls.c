/* A library for which the loader allocates in each thread, and frees under the lock that starts threads. */
#include <string.h>

static __thread char room[3 << 20];

void touch(void) { memset(room, 1, sizeof room); }
