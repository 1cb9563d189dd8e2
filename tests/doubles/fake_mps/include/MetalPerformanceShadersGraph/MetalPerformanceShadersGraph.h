// What torch's MPSStream.h names of this framework.
#pragma once

@class MPSGraph, MPSGraphCompilationDescriptor, MPSGraphExecutionDescriptor;
