/*
 * Zipf's distribution by rejection-inversion, which needs no table: pick a point in the area under
 * x^-theta, and keep it if it lies within the part that belongs to the nearest whole x.
 */
#include "random.h"

#include <math.h>

/* The area from 1 to x. expm1() and log1p() keep it exact when theta is near 1. */
static double area_to(double theta, double x)
{
	return theta == 1 ? log(x) : expm1((1 - theta) * log(x)) / (1 - theta);
}

static double x_with_area(double theta, double area)
{
	return exp(theta == 1 ? area : log1p((1 - theta) * area) / (1 - theta));
}

struct perf_zipf perf_zipf_make(uint64_t count, double theta)
{
	return (struct perf_zipf){
		.theta = theta,
		.count = count,
		.low = area_to(theta, 1.5) - 1,
		.high = area_to(theta, (double)count + 0.5),
	};
}

uint64_t perf_zipf_next(const struct perf_zipf *zipf, uint64_t *state)
{
	for (;;) {
		double fraction = (double)(perf_random(state) >> 11) * 0x1p-53;
		double area = zipf->low + fraction * (zipf->high - zipf->low);
		double rank = round(x_with_area(zipf->theta, area));

		rank = fmin(fmax(rank, 1), (double)zipf->count);
		if (area >= area_to(zipf->theta, rank + 0.5) - pow(rank, -zipf->theta))
			return (uint64_t)rank - 1;
	}
}
