// The part of libdispatch that the bridge and torch's headers name.
#pragma once

typedef struct dispatch_queue_s* dispatch_queue_t;

extern "C" void dispatch_sync_f(dispatch_queue_t queue, void* context, void (*work)(void*));
