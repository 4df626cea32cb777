// S3 and stores like it, through the AWS SDK.

#ifndef ZEROD_STORAGE_OBJECTS_S3_H_
#define ZEROD_STORAGE_OBJECTS_S3_H_

namespace zerod {

// Lets this process use s3:// paths. The first use starts the SDK, and reads its settings.
void UseS3();

}  // namespace zerod

#endif  // ZEROD_STORAGE_OBJECTS_S3_H_
