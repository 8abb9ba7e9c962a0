/* Usage: rtrlib_driver PORT ROUTES CODES
 *
 * Loads RTRlib's table from the cache on 127.0.0.1:PORT and validates the "prefix origin" rows of ROUTES.
 * CODES gets a byte a row (RTRlib's states are numbered as in RFC 8097), standard output the figures.
 */
#include <err.h>
#include <rtrlib/rtrlib.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static sem_t settled;

static double lap(void)
{
	static double last;
	struct timespec clock;

	clock_gettime(CLOCK_MONOTONIC, &clock);
	double before = last;
	last = clock.tv_sec + clock.tv_nsec * 1e-9;
	return last - before;
}

static long resident_bytes(void)
{
	long pages;
	FILE *statm = fopen("/proc/self/statm", "r");

	if (!statm || fscanf(statm, "%*d %ld", &pages) != 1)
		err(1, "statm");
	fclose(statm);
	return pages * sysconf(_SC_PAGESIZE);
}

static void on_status(const struct rtr_mgr_group *group, enum rtr_mgr_status status,
		      const struct rtr_socket *socket, void *unused)
{
	if (status == RTR_MGR_ERROR)
		errx(1, "the sync failed");
	if (status == RTR_MGR_ESTABLISHED)
		sem_post(&settled);
}

static struct rtr_mgr_config *load_table(char *port)
{
	static struct tr_socket transport;
	static struct rtr_socket session = {.tr_socket = &transport}, *sessions[] = {&session};
	struct rtr_mgr_group group = {.sockets = sessions, .sockets_len = 1, .preference = 1};
	struct tr_tcp_config cache = {.host = "127.0.0.1", .port = port};
	struct rtr_mgr_config *manager;

	if (sem_init(&settled, 0, 0) || tr_tcp_init(&cache, &transport) ||
	    rtr_mgr_init(&manager, &group, 1, 3600, 7200, 600, NULL, NULL, on_status, NULL) ||
	    rtr_mgr_start(manager) || sem_wait(&settled))
		errx(1, "cannot start RTRlib");
	return manager;
}

static char *slurp(const char *path, size_t *rows)
{
	char *text = NULL;
	size_t room;
	FILE *file = fopen(path, "r");

	if (!file || getdelim(&text, &room, 0, file) < 0)
		err(1, "%s", path);
	*rows = 0;
	for (char *end = text; (end = strchr(end, '\n')); end++)
		++*rows;
	return text;
}

int main(int argc, char **argv)
{
	if (argc != 4)
		errx(2, "usage: rtrlib_driver PORT ROUTES CODES");

	long empty = resident_bytes();
	lap();
	struct rtr_mgr_config *manager = load_table(argv[1]);
	printf("{\"sync\": %.9f, ", lap());
	printf("\"memory\": %ld, ", resident_bytes() - empty);

	size_t rows;
	char *text = slurp(argv[2], &rows);
	struct pfx_record *routes = calloc(rows, sizeof(*routes));
	unsigned char *codes = malloc(rows);
	lap();
	for (size_t i = 0; i < rows; i++, text++) {
		char *address = strsep(&text, "/");

		if (!text || lrtr_ip_str_to_addr(address, &routes[i].prefix))
			errx(1, "row %zu is no route", i + 1);
		routes[i].min_len = strtoul(text, &text, 10);
		routes[i].asn = strtoul(text, &text, 10);
	}
	printf("\"parsing\": %.9f, ", lap());

	for (size_t i = 0; i < rows; i++) {
		enum pfxv_state state;

		if (rtr_mgr_validate(manager, routes[i].asn, &routes[i].prefix, routes[i].min_len, &state))
			errx(1, "row %zu got no verdict", i + 1);
		codes[i] = state;
	}
	printf("\"lookups\": %.9f}\n", lap());

	FILE *output = fopen(argv[3], "wb");
	if (!output || fwrite(codes, 1, rows, output) != rows || fclose(output))
		err(1, "%s", argv[3]);
	return 0;
}
