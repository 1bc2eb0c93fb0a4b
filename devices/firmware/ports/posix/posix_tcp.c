/* A TCP connection that never waits, except to look up a name. */
#include "posix.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* An address gets this long to answer, while another is left to try. */
#define ADDRESS_MILLISECONDS 3000u

static bool would_wait(void) { return errno == EAGAIN || errno == EWOULDBLOCK || errno == EINTR; }

static void close_socket(tcp_link *link) {
    if (link->socket >= 0) close(link->socket);
    link->socket = -1;
    link->connecting = link->blocked = link->drained = false;
    link->at = link->end = 0;
}

static bool look_up(tcp_link *link) {
    struct addrinfo wanted = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    char port[6];
    snprintf(port, sizeof port, "%u", (unsigned)link->port);
    int error = getaddrinfo(link->host, port, &wanted, &link->addresses);
    if (error) {
        link->failure = gai_strerror(error);
        link->addresses = NULL;
    }
    link->next = link->addresses;
    return !error;
}

/* Starts to connect to the next address. Returns 0 once connected, EINPROGRESS, or why not. */
static int start_connecting(tcp_link *link) {
    const struct addrinfo *address = link->next;
    const int on = 1;
    link->next = address->ai_next;
    link->since = steady_milliseconds(NULL);
    link->socket = socket(address->ai_family, address->ai_socktype, address->ai_protocol);
    if (link->socket < 0 || fcntl(link->socket, F_SETFL, O_NONBLOCK)) return errno;
    setsockopt(link->socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    return connect(link->socket, address->ai_addr, address->ai_addrlen) ? errno : 0;
}

static int check_connecting(tcp_link *link) {
    struct pollfd ready = {link->socket, POLLOUT, 0};
    int error;
    socklen_t size = sizeof error;
    if (poll(&ready, 1, 0) > 0) return getsockopt(link->socket, SOL_SOCKET, SO_ERROR, &error, &size) ? errno : error;
    return link->next && steady_milliseconds(NULL) - link->since > ADDRESS_MILLISECONDS ? ETIMEDOUT : EINPROGRESS;
}

static int open_link(void *context) {
    tcp_link *link = context;
    if (!link->addresses && !look_up(link)) return -1;
    int error = link->connecting ? check_connecting(link) : start_connecting(link);
    link->connecting = error == EINPROGRESS;
    link->failure = error ? strerror(link->connecting ? ETIMEDOUT : error) : NULL;
    if (!error) return 1;
    if (link->connecting) return 0;
    close_socket(link);
    return link->next ? 0 : -1;
}

/* Training takes many steps in a millisecond, so a socket that was found empty is left alone for the rest of it. */
static int read_link(void *context, uint8_t *bytes, size_t most) {
    tcp_link *link = context;
    if (link->at == link->end) {
        uint32_t now = steady_milliseconds(NULL);
        if (link->drained && now == link->since) return 0;
        ssize_t got = recv(link->socket, link->buffer, sizeof link->buffer, 0);
        link->drained = got < 0 && would_wait();
        link->since = now;
        if (got <= 0) return link->drained ? 0 : -1;
        link->at = 0;
        link->end = (size_t)got;
    }
    size_t size = link->end - link->at < most ? link->end - link->at : most;
    memcpy(bytes, link->buffer + link->at, size);
    link->at += size;
    return (int)size;
}

static int write_link(void *context, const uint8_t *bytes, size_t most) {
    tcp_link *link = context;
    ssize_t sent = send(link->socket, bytes, most < INT_MAX ? most : INT_MAX, 0);
    link->blocked = sent < 0 && would_wait();
    return link->blocked ? 0 : (int)sent;
}

static void close_link(void *context) {
    tcp_link *link = context;
    close_socket(link);
    if (link->addresses) freeaddrinfo(link->addresses);
    link->addresses = link->next = NULL;
    link->endings++;
}

tf_stream tcp_stream(tcp_link *link, const char *host, uint16_t port) {
    *link = (tcp_link){.host = host, .port = port, .socket = -1};
    return (tf_stream){link, open_link, read_link, write_link, close_link};
}

void tcp_wait(tcp_link *link, int other, uint32_t milliseconds) {
    bool buffered = link->at < link->end;
    if (!milliseconds || (buffered && !link->blocked)) return;
    short events = 0;
    if (!buffered) events |= POLLIN;
    if (link->connecting || link->blocked) events |= POLLOUT;
    struct pollfd watched[] = {{link->socket, events, 0}, {other, POLLIN, 0}};
    poll(watched, 2, milliseconds < INT_MAX ? (int)milliseconds : INT_MAX);
    link->drained = false;
}
