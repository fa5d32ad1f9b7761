// Fetching the experts of a mapped model from disk.
//
// Left to page faults, they arrive one piece after another, each with as much of its neighbours as
// the system reads ahead. Asked for together they take a third of the bytes, and half the time.
#pragma once

#include "api.h"

namespace qmoe {

// Whether the process has lately been reading from disk, since a page fault that had to. Call it
// once for each pass over experts. While all is in memory, this spares them the cost of `page_in`.
bool is_paging();

// Starts reading one matrix of a stack, unless it is in memory. Only Linux takes the advice.
void page_in(const Weight& stack, Index matrix);

}  // namespace qmoe
