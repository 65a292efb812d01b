"""Draws any MuJoCo model, with no display and no OpenGL. It serves Brax's robots too."""

from refqd_mpi.tasks.drawing.episode import video_of_joints, video_of_links

__all__ = ["video_of_joints", "video_of_links"]
