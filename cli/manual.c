#include "cli/manual.h"

#include "base/version.h"
#include "rpc/job/keys.h"

#include <stdio.h>
#include <string.h>

/* One line of roff's input. */
static void print_roff(const char *text)
{
    fputs("\\&", stdout);
    for (const char *c = text; *c; c++) {
        if (*c == '\\' || *c == '-')
            fputs(*c == '-' ? "\\-" : "\\e", stdout);
        else if (strncmp(c, "\n ", 2) == 0) /* a further usage */
            fputs("\n.br\n", stdout), c += strspn(c + 1, " ");
        else
            putchar(*c == '\n' ? ' ' : *c);
    }
    putchar('\n');
}

static void print_item(const char *name, const char *value, const char *meaning)
{
    printf(".TP\n.B\n");
    print_roff(name);
    if (value)
        printf(".br\n.I\n"), print_roff(value);
    print_roff(meaning);
}

static void print_command(const struct command *command)
{
    printf(".SS troupe %s\n", command->name);
    print_roff(command->usage);
    printf(".PP\n");
    print_roff(command->details);
    for (int flag = 0; flag < FLAG_COUNT; flag++)
        if (command_takes(command, flag))
            print_item(flags[flag].name, flags[flag].value, flags[flag].help);
}

void manual_print(const struct command *const *all)
{
    printf(".TH TROUPE 1 \"\" \"troupe " TROUPE_VERSION "\"\n.nh\n.ad l\n"
           ".SH NAME\ntroupe \\- train models on groups of worker processes\n"
           ".SH SYNOPSIS\n.B troupe\n.I COMMAND\n[OPTIONS]\n.SH COMMANDS\n");
    for (size_t i = 0; all[i]; i++)
        if (all[i]->summary)
            print_command(all[i]);

    printf(".SH THE JOB FILE\n");
    for (const struct key *key = job_keys; key < job_keys + job_key_count; key++)
        print_item(key->name, key->type->describe(key).string, key->help);
    printf(".SH EXIT STATUS\n0 done; 1 the job or request failed; 2 bad usage or input; 130 interrupted.\n"
           ".SH SEE ALSO\nThe manual in share/doc/troupe, beside the folder of this program.\n");
}

static void print_flags(const struct command *command)
{
    printf("        %s) words='--help", command->name);
    for (int flag = 0; flag < FLAG_COUNT; flag++)
        if (command_takes(command, flag))
            printf(" %s", flags[flag].name);
    printf("' ;;\n");
}

void manual_print_completion(const struct command *const *all)
{
    printf("_troupe() {\n"
           "    local typed=${COMP_WORDS[COMP_CWORD]} words=\n"
           "    if ((COMP_CWORD == 1)); then\n"
           "        words='");
    for (size_t i = 0; all[i]; i++)
        if (all[i]->summary)
            printf("%s ", all[i]->name);

    printf("--help --version'\n"
           "    elif [[ ${COMP_WORDS[COMP_CWORD - 1]} == --set ]]; then\n"
           "        compopt -o nospace 2>/dev/null || true\n"
           "        words='");
    for (size_t i = 0; i < job_key_count; i++)
        printf("%s= ", job_keys[i].name);

    printf("'\n"
           "    elif [[ $typed == -* ]]; then\n"
           "        case ${COMP_WORDS[1]} in\n");
    for (size_t i = 0; all[i]; i++)
        if (all[i]->summary)
            print_flags(all[i]);

    printf("        esac\n"
           "    elif [[ $COMP_CWORD == 2 && ${COMP_WORDS[1]} == plugin ]]; then\n"
           "        words='new inspect'\n"
           "    elif [[ $COMP_CWORD == 2 && ${COMP_WORDS[1]} == token ]]; then\n"
           "        words='create revoke'\n"
           "    fi\n"
           "    mapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$typed\")\n"
           "}\n"
           "complete -o default -F _troupe troupe\n");
}
