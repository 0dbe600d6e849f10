/* The host program's locale may write 0.5 as 0,5, and no spec, report or message does. This changes only the calling
 * thread's, and allocates nothing. */
#ifndef FUSE8_API_PLAIN_LOCALE_H
#define FUSE8_API_PLAIN_LOCALE_H

#include <locale.h>

typedef struct PlainLocale {
    locale_t plain, host;
} PlainLocale;

static inline PlainLocale enter_plain_locale(void) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    return (PlainLocale){plain, uselocale(plain)};
}

static inline void leave_plain_locale(PlainLocale locale) {
    uselocale(locale.host);
    if (locale.plain)
        freelocale(locale.plain);
}

#endif
