"""Lists every supported entry, under the name that configs use."""

from narrowgauge.accuracy_checker import (
    adapters,
    converters,
    metrics,
    postprocessing,
    preprocessing,
    yolo,
)

ADAPTERS: dict[str, type[adapters.Adapter]] = {
    "class_agnostic_detection": adapters.ClassAgnostic,
    "classification": adapters.Classification,
    "detr": adapters.Detr,
    "nanodet": adapters.NanoDet,
    "segmentation": adapters.Segmentation,
    "ssd": adapters.Ssd,
    "ssd_onnx": adapters.SsdOnnx,
    "yolo_v2": yolo.YoloV2,
    "yolo_v3": yolo.YoloV3,
    "yolo_v5": yolo.YoloV5,
    "yolox": yolo.YoloX,
}

CONVERTERS: dict[str, type[converters.Converter]] = {
    "cvat_object_detection": converters.Cvat,
    "imagenet": converters.ImageNet,
    "mscoco_detection": converters.Coco,
    "voc_detection": converters.VocDetection,
    "voc_segmentation": converters.VocSegmentation,
    "wider": converters.Wider,
}

READERS: dict[str, type[preprocessing.Reader]] = {
    "opencv_imread": preprocessing.Reader,
    "pillow_imread": preprocessing.PillowReader,
}

PREPROCESSING: dict[str, type[preprocessing.Preprocessor]] = {
    "bgr_to_gray": preprocessing.ToGrey,
    "bgr_to_rgb": preprocessing.SwapChannelsEntry,
    "crop": preprocessing.CropEntry,
    "normalization": preprocessing.Normalization,
    "padding": preprocessing.Padding,
    "resize": preprocessing.ResizeEntry,
    "rgb_to_bgr": preprocessing.SwapChannelsEntry,
    "rgb_to_gray": preprocessing.ToGrey,
}

POSTPROCESSING: dict[str, type[postprocessing.Postprocessor]] = {
    "cast_to_int": postprocessing.CastToInt,
    "class_aware_nms": postprocessing.ClassAwareNms,
    "clip_boxes": postprocessing.ClipBoxes,
    "crop_or_pad": postprocessing.CropOrPadMask,
    "crop_padded_prediction": postprocessing.CropPadding,
    "diou_nms": postprocessing.DistanceNms,
    "encode_segmentation_mask": postprocessing.EncodeMask,
    "faster_rcnn_postprocessing_resize": postprocessing.ResizePaddedBoxes,
    "filter": postprocessing.Filter,
    "nms": postprocessing.Nms,
    "resize_prediction_boxes": postprocessing.ResizeBoxes,
    "resize_segmentation_mask": postprocessing.ResizeMask,
    "shift_labels": postprocessing.ShiftLabels,
}

METRICS: dict[str, type[metrics.MetricEntry]] = {
    "accuracy": metrics.Accuracy,
    "coco_orig_precision": metrics.OriginalCocoPrecision,
    "coco_precision": metrics.CocoPrecision,
    "map": metrics.MeanAveragePrecision,
    "mean_iou": metrics.MeanIou,
    "segmentation_accuracy": metrics.SegmentationAccuracy,
}
