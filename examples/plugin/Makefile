CFLAGS ?= -O2 -g -Wall
PLUGINDIR ?= $(shell pkg-config --variable=plugindir keelway)

cbt.so: cbt.c
	$(CC) $(CFLAGS) -shared -fPIC -o $@ $< $(LDFLAGS) $(shell pkg-config --cflags --libs keelway)

install: cbt.so
	install -D -m 644 -t $(DESTDIR)$(PLUGINDIR) $<

.PHONY: install
