#pragma once

// TCP sockets, all non-blocking and close-on-exec. A failure's message is only the system's reason.

#include <gdrpc/butil/status.h>
#include <gdrpc/butil/unique_fd.h>
#include <gdrpc/rpc/link/address.h>

namespace gdrpc {

// The socket turns writable when the attempt is over; ConnectOutcome then tells how it went.
Result<UniqueFd> BeginConnect(const SocketAddress& address);
Status ConnectOutcome(int socket);

Result<UniqueFd> Listen(const SocketAddress& address);
// An invalid descriptor if no connection is waiting.
Result<UniqueFd> Accept(int listener, SocketAddress& peer);

SocketAddress LocalAddress(int socket);

}  // namespace gdrpc
