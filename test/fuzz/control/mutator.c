/*
 * Mutates an input that is JSON as a tree, since most changes of a byte would only break its
 * syntax. Calls gain parameters from their methods' descriptions.
 */
#include "control.h"
#include "rpc/internal.h"

#define MAX_NODES 2048
#define MAX_STRING 600

struct node {
	json_t *value;
	json_t *parent;
	const char *key; /* NULL in an array. */
	size_t index;
};

/* Every value but the root, nearest first. */
struct tree {
	json_t *root;
	size_t count;
	struct node nodes[MAX_NODES];
};

static struct tree tree;
static struct tree donor;
static unsigned int random_state;

static size_t below(size_t limit)
{
	return rand_r(&random_state) % limit;
}

static void list_children(struct tree *list, json_t *parent)
{
	struct node node = {.parent = parent};

	json_array_foreach(parent, node.index, node.value) {
		if (list->count < MAX_NODES)
			list->nodes[list->count++] = node;
	}
	json_object_foreach(parent, node.key, node.value) {
		if (list->count < MAX_NODES)
			list->nodes[list->count++] = node;
	}
}

/* Release the root even if this is false. */
static bool read_tree(struct tree *list, const uint8_t *data, size_t size)
{
	json_error_t error;

	list->root = kw_json_parse((const char *)data, size, 0, &error);
	list->count = 0;
	list_children(list, list->root);
	for (size_t i = 0; i < list->count; i++)
		list_children(list, list->nodes[i].value);
	return list->count > 0;
}

/* 0 if it does not fit. */
static size_t write_tree(uint8_t *data, size_t max_size)
{
	char *text = kw_json_dump(tree.root, JSON_COMPACT);
	size_t size = text && strlen(text) <= max_size ? strlen(text) : 0;

	for (size_t i = 0; i < size; i++)
		data[i] = text[i];
	free(text);
	return size;
}

static const struct node *any_node(const struct tree *list)
{
	return &list->nodes[below(list->count)];
}

/* NULL if there is none. */
static const struct node *any_named(const struct tree *list, const char *key)
{
	const struct node *chosen = NULL;
	size_t seen = 0;

	for (const struct node *node = list->nodes; node < list->nodes + list->count; node++) {
		if (key && node->key && strcmp(node->key, key) == 0 && below(++seen) == 0)
			chosen = node;
	}
	return chosen;
}

static void replace(const struct node *node, json_t *value)
{
	if (node->key)
		json_object_set_new(node->parent, node->key, value);
	else
		json_array_set_new(node->parent, node->index, value);
}

/* Values */

static json_t *number_near(uint64_t old)
{
	switch (below(6)) {
	case 0:
		return json_integer((json_int_t)(old + below(9) - 4));
	case 1:
		return json_integer((json_int_t)(old ^ 1ULL << below(32)));
	case 2:
		return kw_json_uint((2ULL << below(64)) - below(2));
	case 3:
		return json_integer(512 * (json_int_t)below(20));
	default:
		return json_integer((json_int_t)below(5));
	}
}

static json_t *string_near(const char *old)
{
	static const char digits[] = "0123456789abcdef";
	char text[MAX_STRING];
	size_t size = strnlen(old, sizeof(text));

	memcpy(text, old, size);
	/* The hand-over's bytes are written so. */
	if (size > 1 && text[0] == '#' && below(8) > 0)
		text[1 + below(size - 1)] = digits[below(2) ? below(16) : below(3)];
	else
		size = LLVMFuzzerMutate((uint8_t *)text, size, sizeof(text));
	return json_stringn(text, strnlen(text, size));
}

static json_t *any_value(void)
{
	switch (below(8)) {
	case 0:
		return json_null();
	case 1:
		return json_boolean(below(2));
	case 2:
		return below(2) ? json_array() : json_object();
	case 3:
		return json_real((double)(1ULL << below(64)) / 4);
	case 4:
		return string_near("");
	case 5:
		return number_near(0);
	default:
		return json_deep_copy(any_node(&tree)->value);
	}
}

static json_t *value_near(const json_t *old)
{
	if (json_is_integer(old))
		return number_near(json_integer_value(old));
	if (json_is_string(old))
		return string_near(json_string_value(old));
	return json_is_boolean(old) ? json_boolean(json_is_false(old)) : any_value();
}

/* Calls */

static json_t *string_for(const struct kw_rpc_param *param)
{
	const struct node *like = any_named(&tree, below(4) ? param->name : "name");
	const char *cursor = param->choices;
	const char *word;
	json_t *chosen = NULL;

	for (size_t seen = 1, length; (length = kw_next_word(&cursor, &word)) > 0; seen++) {
		if (below(seen) > 0)
			continue;
		json_decref(chosen);
		chosen = json_stringn(word, length);
	}
	if (chosen)
		return chosen;
	return like ? json_deep_copy(like->value) : string_near("a");
}

static json_t *number_for(const struct kw_rpc_param *param)
{
	return number_near(below(2) ? param->min : param->max);
}

/* NOLINTBEGIN(misc-no-recursion): it goes only as deep as the descriptions nest. */

static json_t *object_for(const struct kw_rpc_param *params);

static json_t *value_for(const struct kw_rpc_param *param)
{
	switch (param->type) {
	case KW_PARAM_STRING:
		return string_for(param);
	case KW_PARAM_BOOL:
		return json_boolean(below(2));
	case KW_PARAM_UUID:
		return json_sprintf("00000000-0000-0000-0000-%012zx", below(4));
	case KW_PARAM_STRINGS:
		return json_pack("[o]", string_for(param));
	case KW_PARAM_STRING_MAP:
		return json_pack("{so}", "key", string_for(param));
	case KW_PARAM_UINTS:
		return json_pack("[o]", number_for(param));
	case KW_PARAM_OBJECT:
		return object_for(param->members);
	case KW_PARAM_OBJECTS:
		return json_pack("[o]", object_for(param->members));
	default:
		return number_for(param);
	}
}

static json_t *object_for(const struct kw_rpc_param *params)
{
	json_t *object = json_object();

	for (; params && params->name; params++) {
		if (params->required || below(8) == 0)
			json_object_set_new(object, params->name, value_for(params));
	}
	return object;
}

/* NOLINTEND(misc-no-recursion) */

static void add_params(json_t *call, const char *name)
{
	const struct kw_rpc_method *method = name ? kw_rpc_find(name) : NULL;
	json_t *more = object_for(method ? method->params : NULL);

	if (json_object_update_missing(json_object_get(call, "params"), more) != 0)
		json_object_set(call, "params", more);
	json_decref(more);
}

static void add_call(json_t *neighbour)
{
	size_t count = 1;

	while (kw_rpc_method_at(count))
		count++;

	const struct kw_rpc_method *method = kw_rpc_method_at(below(count));
	json_t *call = json_copy(neighbour);
	json_t *list = tree.root;

	for (size_t i = 0; i < tree.count; i++) {
		if (tree.nodes[i].value == neighbour)
			list = tree.nodes[i].parent;
	}
	json_object_set_new(call, "method", json_string(method->name));
	json_object_set_new(call, "params", object_for(method->params));
	if (json_array_append(list, call) != 0)
		json_object_update(neighbour, call);
	json_decref(call);
}

/* Trees */

/* Puts a copy of the node where one of its name is, or into any array or object. */
static void graft(const struct node *scion)
{
	const struct node *namesake = any_named(&tree, scion->key);
	json_t *copy = json_deep_copy(scion->value);
	json_t *parent = any_node(&tree)->parent;

	if (namesake && json_is_array(namesake->value) && below(2))
		json_array_extend(namesake->value, copy);
	else if (namesake && below(2))
		replace(namesake, json_incref(copy));
	else if (scion->key)
		json_object_set(parent, scion->key, copy);
	else
		json_array_insert(parent, below(json_array_size(parent) + 1), copy);
	json_decref(copy);
}

static void remove_or_repeat(const struct node *node)
{
	if (node->key)
		json_object_del(node->parent, node->key);
	else if (below(2))
		json_array_remove(node->parent, node->index);
	else
		json_array_insert_new(node->parent, below(json_array_size(node->parent) + 1),
				      json_deep_copy(node->value));
}

static void mutate_tree(void)
{
	const struct node *node = any_node(&tree);
	const struct node *method = any_named(&tree, "method");
	size_t choice = below(12);

	if (choice == 0 && method)
		add_call(method->parent);
	else if (choice <= 2 && method)
		add_params(method->parent, json_string_value(method->value));
	else if (choice == 3)
		replace(node, any_value());
	else if (choice == 4)
		graft(node);
	else if (choice <= 6)
		remove_or_repeat(node);
	else
		replace(node, value_near(node->value));
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned int seed)
{
	size_t written = 0;

	random_state = seed;
	if (read_tree(&tree, data, size) && below(16) > 0) {
		mutate_tree();
		written = write_tree(data, max_size);
	}
	json_decref(tree.root);
	return written > 0 ? written : LLVMFuzzerMutate(data, size, max_size);
}

size_t LLVMFuzzerCustomCrossOver(const uint8_t *data, size_t size, const uint8_t *other,
				 size_t other_size, uint8_t *out, size_t max_size,
				 unsigned int seed)
{
	bool has_tree = read_tree(&tree, data, size);
	bool has_donor = read_tree(&donor, other, other_size);
	size_t written = 0;

	random_state = seed;
	if (has_tree && has_donor) {
		graft(any_node(&donor));
		written = write_tree(out, max_size);
	}
	json_decref(tree.root);
	json_decref(donor.root);
	return written;
}
