// The part of Foundation that the bridge and torch's headers name.
#pragma once

#include <dispatch/dispatch.h>

typedef bool BOOL;
typedef long NSInteger;
typedef unsigned long NSUInteger;

#define YES true
#define NO false
#define nil nullptr

@protocol NSObject
- (instancetype)retain;
- (void)release;
- (instancetype)autorelease;
@end

// GCC's runtime needs instance variables in the interface.
__attribute__((objc_root_class))
@interface NSObject<NSObject> {
  Class isa;
  long extra_references;
}
+ (instancetype)alloc;
+ (instancetype)new;
- (instancetype)init;
- (void)dealloc;
@end

@interface NSString : NSObject {
  char* characters;
}
+ (instancetype)stringWithUTF8String:(const char*)text;
- (const char*)UTF8String;
@end

@interface NSError : NSObject {
  NSString* message;
  NSInteger number;
}
// The fake's own.
+ (NSError*)saying:(const char*)text code:(NSInteger)code;
- (NSInteger)code;
- (NSString*)localizedDescription;
@end

@class NSDictionary;
