"""SameDiff graphs (`.fb`), and the FlatBuffers messages that they share with libnd4j's GraphServer."""
