/* Who has to go when every place for a peer that has proved nothing is taken. */
#include "net/net.h"

#include <stdlib.h>
#include <string.h>

/* An address with no more than this part of the places is left alone. */
#define FAIR_SHARE 8

static int compare_places(const void *left, const void *right)
{
	const struct kw_place *a = left;
	const struct kw_place *b = right;
	int order = kw_address_compare_hosts(a->peer, b->peer);

	return order ? order : (a->rank > b->rank) - (a->rank < b->rank);
}

size_t kw_places_choose_losers(struct kw_place *places, size_t count)
{
	size_t most = 0;
	size_t first_of_most = 0;

	for (size_t i = 0; i < count; i++)
		places[i].rank = i;
	qsort(places, count, sizeof(*places), compare_places);
	for (size_t first = 0, i = 0; i < count; i++) {
		if (kw_address_compare_hosts(places[first].peer, places[i].peer) != 0)
			first = i;
		if (i - first + 1 > most) {
			most = i - first + 1;
			first_of_most = first;
		}
	}
	if (most <= count / FAIR_SHARE)
		return 0;
	memmove(places, places + first_of_most, most / 2 * sizeof(*places));
	return most / 2;
}
