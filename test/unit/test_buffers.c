#include "embedded.h"
#include "net/peer_memory.h"

#define POOL_COUNT 16
#define RESERVE (POOL_COUNT / 8)
#define SMALL (4 * KW_KIB)
#define USERS 24
#define REQUESTS_EACH 24

struct request {
	struct kw_buffer_waiter waiter;
	uint32_t size;
	bool waiting;
	uint8_t *buffer;
	unsigned int asked_at;
	unsigned int served_at;
};

static struct kw_buffer_pool *pool;
static unsigned int events;

/* The first user alone may take from the reserve. */
static struct user {
	struct kw_buffer_share share;
	struct request requests[REQUESTS_EACH];
} users[USERS];

static int create_pool(void **state)
{
	if (embed_reactor(state) < 0)
		return -1;
	pool = kw_buffer_pool_create(POOL_COUNT, KW_ANY_NODE, &(struct kw_error){0});
	memset(users, 0, sizeof(users));
	for (size_t i = 0; i < USERS; i++)
		kw_buffer_share_init(&users[i].share, pool, i == 0);
	return pool ? 0 : -1;
}

/* Both ends of a buffer bear its request's mark, which a second owner would overwrite. */
static void accept_buffer(struct kw_buffer_waiter *waiter, void *buffer)
{
	struct request *request = KW_CONTAINER_OF(waiter, struct request, waiter);

	assert_true(request->waiting);
	assert_int_equal((uintptr_t)buffer % KW_PAGE_SIZE, 0);
	request->waiting = false;
	request->buffer = buffer;
	request->served_at = ++events;
	memcpy(request->buffer, &events, sizeof(events));
	memcpy(request->buffer + request->size - sizeof(events), &events, sizeof(events));
}

static struct request *ask(struct user *user, size_t index, uint32_t size)
{
	struct request *request = &user->requests[index];

	*request = (struct request){
		.waiter.granted = accept_buffer,
		.size = size,
		.waiting = true,
		.asked_at = ++events,
	};
	void *buffer = kw_buffer_get(&user->share, size, &request->waiter);

	if (buffer)
		accept_buffer(&request->waiter, buffer);
	return request;
}

/* Gives the buffer back, or stops waiting for it. */
static void release(struct user *user, size_t index)
{
	struct request *request = &user->requests[index];

	if (request->waiting)
		kw_buffer_cancel(&user->share, &request->waiter);
	if (request->buffer) {
		assert_memory_equal(request->buffer, &request->served_at, sizeof(events));
		assert_memory_equal(request->buffer + request->size - sizeof(events),
				    &request->served_at, sizeof(events));
		kw_buffer_put(&user->share, request->buffer, request->size);
	}
	*request = (struct request){0};
}

static int destroy_pool(void **state)
{
	for (size_t i = 0; i < (size_t)USERS * REQUESTS_EACH; i++)
		release(&users[i % USERS], i / USERS);
	kw_buffer_pool_destroy(pool);
	/* Nothing of the pool's may still be deferred. */
	assert_false(kw_reactor_poll());
	return leave_reactor(state);
}

#define pool_test(test) cmocka_unit_test_setup_teardown(test, create_pool, destroy_pool)

/* Users from the second on take one small buffer each, until only the reserve is left. */
static struct user *exhaust_pool(void)
{
	struct user *user = &users[1];

	for (; user <= &users[POOL_COUNT - RESERVE]; user++)
		assert_non_null(ask(user, 0, SMALL)->buffer);
	assert_null(kw_buffer_get(&user->share, SMALL, NULL));
	return user;
}

static void the_last_buffer_freed_is_the_next_given(void **state)
{
	ask(&users[1], 0, SMALL);
	uint8_t *freed = ask(&users[1], 1, SMALL)->buffer;

	release(&users[1], 0);
	release(&users[1], 1);
	assert_ptr_equal(ask(&users[2], 0, 512)->buffer, freed);
}

static void a_greedy_user_leaves_half_to_the_others(void **state)
{
	for (size_t i = 0; i < REQUESTS_EACH; i++)
		ask(&users[1], i, SMALL);
	kw_reactor_poll();
	assert_int_equal(users[1].share.held[0], (POOL_COUNT - RESERVE) / 2);
	assert_int_equal(kw_buffer_pool_waits(pool), REQUESTS_EACH - users[1].share.held[0]);
	assert_non_null(ask(&users[2], 0, SMALL)->buffer);
}

static void the_reserve_and_other_classes_outlast_a_shortage(void **state)
{
	struct user *late = exhaust_pool();

	assert_true(ask(late, 0, SMALL)->waiting);
	assert_non_null(ask(&users[0], 0, SMALL)->buffer);
	assert_non_null(ask(&users[1], 1, SMALL + 1)->buffer);
	assert_non_null(ask(&users[1], 2, KW_BUFFER_MAX)->buffer);
}

static void a_newcomer_cannot_jump_the_line(void **state)
{
	struct user *late = exhaust_pool();
	struct request *first = ask(&late[0], 0, SMALL);

	release(&users[1], 0);
	struct request *second = ask(&late[1], 0, SMALL);

	/* Serving is deferred, so that kw_buffer_put() never calls back into its caller. */
	assert_true(first->waiting);
	kw_reactor_poll();
	assert_non_null(first->buffer);
	assert_true(second->waiting);
}

static void a_deep_queue_takes_turns_with_a_shallow_one(void **state)
{
	struct user *deep = exhaust_pool();

	for (size_t i = 0; i < 8; i++)
		ask(deep, i, SMALL);
	struct request *shallow = ask(deep + 1, 0, SMALL);

	for (struct user *user = &users[1]; user < deep; user++)
		release(user, 0);
	kw_reactor_poll();
	assert_in_range(shallow->served_at, deep->requests[0].served_at + 1,
			deep->requests[1].served_at - 1);
}

static void cancelling_lets_the_next_request_through(void **state)
{
	struct user *late = exhaust_pool();

	ask(late, 0, SMALL);
	ask(late, 1, SMALL);
	struct request *large = ask(late, 2, KW_BUFFER_MAX);

	release(late, 1);
	kw_reactor_poll();
	assert_true(large->waiting);
	release(late, 0);
	kw_reactor_poll();
	assert_non_null(large->buffer);
}

static void assert_served_in_order(const struct user *user)
{
	const struct request *end = user->requests + REQUESTS_EACH;

	for (const struct request *served = user->requests; served < end; served++) {
		for (const struct request *other = user->requests; other < end; other++)
			assert_false(served->buffer && other->waiting &&
				     other->asked_at < served->asked_at);
	}
}

/* Gives back all that is held. Returns how many buffers that was, and how many are awaited. */
static unsigned int release_held(unsigned int *waiting)
{
	unsigned int held = 0;

	*waiting = 0;
	for (size_t i = 0; i < (size_t)USERS * REQUESTS_EACH; i++) {
		const struct request *request = &users[i % USERS].requests[i / USERS];

		*waiting += request->waiting;
		if (request->buffer) {
			held++;
			release(&users[i % USERS], i / USERS);
		}
	}
	return held;
}

static void under_random_use_every_request_is_served(void **state)
{
	static const uint32_t sizes[] = {8,
					 SMALL,
					 SMALL + 1,
					 16 * KW_KIB,
					 16 * KW_KIB + 1,
					 128 * KW_KIB,
					 128 * KW_KIB + 1,
					 KW_BUFFER_MAX};
	uint64_t generator = random_seed();
	unsigned int waiting;

	for (int step = 0; step < 20000; step++) {
		/* The number of users grows, so the pool goes from plenty to shortage. */
		struct user *user = &users[random_below(&generator, 1 + step / 500 % USERS)];
		uint32_t index = random_below(&generator, REQUESTS_EACH);

		release(user, index);
		if (random_below(&generator, 2) == 0)
			ask(user, index, sizes[random_below(&generator, KW_COUNT_OF(sizes))]);
		if (random_below(&generator, 4) == 0)
			kw_reactor_poll();
		assert_served_in_order(user);
	}
	assert_true(kw_buffer_pool_waits(pool) > 0);
	do
		kw_reactor_poll();
	while (release_held(&waiting) > 0);
	assert_int_equal(waiting, 0);
	exhaust_pool();
}

static void a_peers_own_reserve_serves_its_waiters_one_at_a_time(void **state)
{
	struct kw_peer_memory memory = {0};
	struct user *late = exhaust_pool();
	struct request *first = ask(late, 0, SMALL);
	struct request *second = ask(late, 1, SMALL);

	/* This one's buffer will come back for its waiter. */
	assert_true(ask(&users[1], 1, SMALL)->waiting);
	assert_null(kw_peer_offer_reserve(&memory, &users[1].share));

	assert_ptr_equal(kw_peer_offer_reserve(&memory, &late->share), &first->waiter);
	first->waiting = false;
	assert_null(kw_peer_offer_reserve(&memory, &late->share));
	kw_peer_put_buffer(&memory, &late->share, KW_BUFFER_RESERVE, memory.reserve, SMALL);
	assert_ptr_equal(kw_peer_offer_reserve(&memory, &late->share), &second->waiter);
	second->waiting = false;
}

static void a_peer_stalls_only_on_a_pools_buffer_and_after_whole_periods(void **state)
{
	const uint8_t since = UINT8_MAX;
	struct kw_peer_memory memory = {.round = since};

	for (int i = 0; i <= KW_PEER_STALL_PERIODS; i++, memory.round++)
		assert_false(kw_peer_is_stalling(&memory, KW_BUFFER_POOL, since));
	assert_true(kw_peer_is_stalling(&memory, KW_BUFFER_POOL, since));
	assert_false(kw_peer_is_stalling(&memory, KW_BUFFER_RESERVE, since));
	assert_false(kw_peer_is_stalling(&memory, KW_BUFFER_SPILL, since));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		pool_test(the_last_buffer_freed_is_the_next_given),
		pool_test(a_greedy_user_leaves_half_to_the_others),
		pool_test(the_reserve_and_other_classes_outlast_a_shortage),
		pool_test(a_newcomer_cannot_jump_the_line),
		pool_test(a_deep_queue_takes_turns_with_a_shallow_one),
		pool_test(cancelling_lets_the_next_request_through),
		pool_test(under_random_use_every_request_is_served),
		pool_test(a_peers_own_reserve_serves_its_waiters_one_at_a_time),
		cmocka_unit_test(a_peer_stalls_only_on_a_pools_buffer_and_after_whole_periods),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
