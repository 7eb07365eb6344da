#include "net/net.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool is_port(const char *text)
{
	size_t digits = strspn(text, "0123456789");

	return digits > 0 && digits <= 5 && text[digits] == '\0' &&
	       strtoul(text, NULL, 10) <= UINT16_MAX;
}

static const char *family_name(int family)
{
	if (family == AF_UNSPEC)
		return "IP";
	return family == AF_INET6 ? "IPv6" : "IPv4";
}

/* The resolver would take 10.0.1 for 10.0.0.1, and 10.0.0.010 for 10.0.0.8. */
static bool is_short_or_octal_ipv4(const char *host)
{
	struct in_addr unused;

	return inet_aton(host, &unused) != 0 && inet_pton(AF_INET, host, &unused) != 1;
}

static int look_up(union kw_address *address, int family, const char *host, const char *port,
		   bool takes_names, struct kw_error *err)
{
	struct addrinfo hints = {
		.ai_family = family,
		.ai_socktype = SOCK_STREAM,
		.ai_flags = AI_NUMERICSERV,
	};
	struct addrinfo *found;
	char bare[NI_MAXHOST];
	int length = (int)strnlen(host, sizeof(bare));
	bool bracketed = length >= 2 && host[0] == '[' && host[length - 1] == ']';

	if (port && !is_port(port))
		return kw_fail(err, -EINVAL, "port '%s' is not a number from 0 to 65535", port);
	snprintf(bare, sizeof(bare), "%.*s", length - 2 * bracketed, host + bracketed);
	if (is_short_or_octal_ipv4(bare))
		return kw_fail(err, -EINVAL,
			       "'%s' is not an %s address: write four decimal numbers, with no "
			       "leading zeros",
			       host, family_name(family));
	/* What cannot be a name is a mistyped literal, and not worth a wait for the resolver. */
	if (!takes_names || strchr(bare, ':') || bare[strspn(bare, "0123456789.")] == '\0')
		hints.ai_flags |= AI_NUMERICHOST;
	int result = getaddrinfo(bare, port ? port : "0", &hints, &found);

	if (result != 0)
		return kw_fail(err, -EINVAL, "'%s' is not an %s address%s: %s", host,
			       family_name(family), takes_names ? ", nor a name for one" : "",
			       gai_strerror(result));
	memset(address, 0, sizeof(*address));
	memcpy(address, found->ai_addr, KW_MIN(found->ai_addrlen, sizeof(*address)));
	freeaddrinfo(found);
	return 0;
}

int kw_address_resolve(union kw_address *address, int family, const char *host, const char *port,
		       struct kw_error *err)
{
	return look_up(address, family, host, port, true, err);
}

int kw_address_parse(union kw_address *address, const char *host, const char *port,
		     struct kw_error *err)
{
	return look_up(address, AF_UNSPEC, host, port, false, err);
}

static bool is_v6(const union kw_address *address)
{
	return address->any.sa_family == AF_INET6;
}

socklen_t kw_address_size(const union kw_address *address)
{
	return is_v6(address) ? sizeof(address->v6) : sizeof(address->v4);
}

uint16_t kw_address_port(const union kw_address *address)
{
	return ntohs(is_v6(address) ? address->v6.sin6_port : address->v4.sin_port);
}

bool kw_address_is_wildcard(const union kw_address *address)
{
	if (is_v6(address))
		return IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
	return address->v4.sin_addr.s_addr == htonl(INADDR_ANY);
}

static bool same_family_and_port(const union kw_address *a, const union kw_address *b)
{
	return a->any.sa_family == b->any.sa_family && kw_address_port(a) == kw_address_port(b);
}

bool kw_address_equal(const union kw_address *a, const union kw_address *b)
{
	if (!same_family_and_port(a, b))
		return false;
	if (is_v6(a))
		return IN6_ARE_ADDR_EQUAL(&a->v6.sin6_addr, &b->v6.sin6_addr) &&
		       a->v6.sin6_scope_id == b->v6.sin6_scope_id;
	return a->v4.sin_addr.s_addr == b->v4.sin_addr.s_addr;
}

int kw_address_compare_hosts(const union kw_address *a, const union kw_address *b)
{
	if (a->any.sa_family != b->any.sa_family)
		return a->any.sa_family - b->any.sa_family;
	if (is_v6(a))
		return memcmp(&a->v6.sin6_addr, &b->v6.sin6_addr, sizeof(a->v6.sin6_addr));
	return memcmp(&a->v4.sin_addr, &b->v4.sin_addr, sizeof(a->v4.sin_addr));
}

bool kw_address_covers(const union kw_address *listener, const union kw_address *address)
{
	if (kw_address_is_wildcard(listener))
		return same_family_and_port(listener, address);
	return kw_address_equal(listener, address);
}

const char *kw_address_host(const union kw_address *address, char text[KW_HOST_TEXT_SIZE])
{
	if (getnameinfo(&address->any, kw_address_size(address), text, KW_HOST_TEXT_SIZE, NULL, 0,
			NI_NUMERICHOST) != 0)
		snprintf(text, KW_HOST_TEXT_SIZE, "unknown");
	return text;
}

const char *kw_address_format(const union kw_address *address, char text[KW_ADDRESS_TEXT_SIZE])
{
	char host[KW_HOST_TEXT_SIZE];

	snprintf(text, KW_ADDRESS_TEXT_SIZE, is_v6(address) ? "[%s]:%u" : "%s:%u",
		 kw_address_host(address, host), kw_address_port(address));
	return text;
}
