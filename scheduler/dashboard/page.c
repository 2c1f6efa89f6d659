#include "scheduler/dashboard/page.h"

#define EMBED(symbol, file) \
    __asm__(".pushsection .rodata\n" #symbol ": .incbin \"" PAGE_FOLDER "/" file \
            "\"\n.byte 0\n.popsection"); \
    extern const char symbol[] __attribute__((visibility("hidden")))

EMBED(page_style, "style.css");
EMBED(page_body, "body.html");
EMBED(page_charts, "charts.js");
EMBED(page_script, "page.js");

void page_write(const char *nonce, struct text *out)
{
    text_printf(
        out,
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<title>troupe</title>\n"
        "<meta name=\"viewport\" content=\"width=device-width\">\n<link rel=\"icon\" href=\"data:,\">\n"
        "<style nonce=\"%s\">\n%s</style>\n%s<script type=\"module\" nonce=\"%s\">\n%s%s</script>\n</html>\n",
        nonce, page_style, page_body, nonce, page_charts, page_script);
}
