# Builds libmodel.a and the example. Link your own program with: libmodel.a -lm -pthread
CFLAGS ?= -O2 -Wall -Wextra
SOURCES := model.c $(wildcard runtime/*.c)
OBJECTS := $(SOURCES:.c=.o)

example: example.c model.h libmodel.a
	$(CC) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) -o $@ example.c libmodel.a -lm -pthread

libmodel.a: $(OBJECTS) $(wildcard code/*.o)
	$(RM) $@
	$(AR) rcs $@ $^

$(OBJECTS): %.o: %.c torchkiln.h $(wildcard runtime/*.h)
	$(CC) -std=gnu11 -D_GNU_SOURCE -fPIC -pthread $(CPPFLAGS) $(CFLAGS) -c -o $@ $<

.PHONY: clean
clean:
	$(RM) example libmodel.a $(OBJECTS)
