"""Reads and writes tf.data snapshots.

An **element** is one item of the saved dataset, and is what the engine treats as a record. A
**member** is one tensor, ragged tensor or sparse tensor in an element's structure; it has nothing
to do with a feed's members. A **component** is the TensorProto that stores a member.
"""
