"""Decoding of images, DICOM, slides and feature files into pixels or bags."""
