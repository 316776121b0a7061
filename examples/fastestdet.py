"""A decoder of your own, for FastestDet (github.com/dog-qiuqiu/FastestDet).

    narrowgauge evaluate FastestDet.onnx --data coco128/images --labels coco128/labels \\
        --preprocess unit,bgr,opencv,area --decoder examples/fastestdet.py:decode --metric ap50

A decoder gets one image's outputs by name, and the height and width of the network's input.
It returns boxes in that input's pixels; narrowgauge maps them back to the image.
"""

import cv2
import numpy as np

SCORE_FLOOR = 0.001
OVERLAP = 0.45


def decode(outputs, size):
    (cells,) = next(iter(outputs.values()))  # objectness, x, y, width, height, then the classes
    _, rows, columns = cells.shape
    row, column = np.indices((rows, columns)).reshape(2, -1)
    cells = cells.reshape(len(cells), -1).astype(np.float64)

    centres = (np.tanh(cells[1:3]) + np.array([column, row])).T / (columns, rows) * size[::-1]
    sides = (1 / (1 + np.exp(-cells[3:5]))).T * size[::-1]
    scores = cells[0].clip(0) ** 0.6 * cells[5:].max(axis=0).clip(0) ** 0.4
    classes = cells[5:].argmax(axis=0)

    corner = centres - sides / 2
    boxes = np.hstack([corner, sides]).tolist()
    kept = list(
        cv2.dnn.NMSBoxesBatched(boxes, scores.tolist(), classes.tolist(), SCORE_FLOOR, OVERLAP)
    )
    return np.hstack([corner, corner + sides])[kept], scores[kept], classes[kept]
