// The part of Foundation that the bridge and torch's headers name.
#pragma once

// Unused here, but the real header brings in their names and macros, with which ours could clash.
#include <MacTypes.h>
#include <dispatch/dispatch.h>
#include <objc/NSObject.h>

@class NSDictionary;

@interface NSString : NSObject
+ (instancetype)stringWithUTF8String:(const char*)text;
- (const char*)UTF8String;
@end

@interface NSError : NSObject
- (NSInteger)code;
- (NSString*)localizedDescription;
@end
