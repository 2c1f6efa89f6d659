#include "scheduler/dashboard/page.h"

#define PART(file) ".incbin \"" PAGE_FOLDER "/" file "\"\n"
#define EMBED(symbol, parts) \
    __asm__(".pushsection .rodata\n" #symbol ":\n" parts ".byte 0\n.popsection"); \
    extern const char symbol[] __attribute__((visibility("hidden")))

EMBED(page_style, PART("style.css"));
EMBED(page_body, PART("body.html"));

/* The scripts become one module, in which each uses only those before it. */
#define SHARED_SCRIPTS PART("format.js") PART("dom.js") PART("api.js") PART("address.js")
#define CHART_SCRIPTS PART("axes.js") PART("charts.js") PART("metrics.js")
#define VIEW_SCRIPTS PART("cluster.js") PART("workers.js") PART("job.js") PART("comparison.js")
EMBED(page_script, SHARED_SCRIPTS CHART_SCRIPTS VIEW_SCRIPTS PART("page.js"));

void page_write(const char *nonce, struct text *out)
{
    text_printf(
        out,
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<title>troupe</title>\n"
        "<meta name=\"viewport\" content=\"width=device-width\">\n<link rel=\"icon\" href=\"data:,\">\n"
        "<style nonce=\"%s\">\n%s</style>\n%s<script type=\"module\" nonce=\"%s\">\n%s</script>\n</html>\n",
        nonce, page_style, page_body, nonce, page_script);
}
