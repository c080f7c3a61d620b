"""The reflection kind: the layers m, t, r and c, from a pair of sources and a simulated pane of glass."""

from cull import geometry, mixtures
from pipeline.kinds import Kind, PublishedBaseline, RecipeStatistic
from pipeline.kinds.reflection.quality_warnings import list_quality_warnings
from pipeline.kinds.reflection.recipe import ReflectionRecipe
from pipeline.kinds.reflection.settings import PAPER_PRESET, ReflectionSettings
from pipeline.kinds.reflection.simulator import ReflectionSimulator
from pipeline.shards.schema import Layer, Schema
from simulation.pixels.crops import SEARCH_SIZE

KIND = Kind(
    settings=ReflectionSettings,
    presets={"paper": PAPER_PRESET},
    pairings={
        ("outdoor", "indoor"): "looking out of a window",
        ("indoor", "outdoor"): "looking in from outside",
        ("indoor", "indoor"): "glass indoors",
    },
    recipe=ReflectionRecipe,
    simulator=ReflectionSimulator,
    reasons=geometry.REASONS | mixtures.REASONS,
    uses_c5=True,
    matches_recipe=ReflectionRecipe.matches_layers,
    list_quality_warnings=list_quality_warnings,
    schema=Schema(
        layers=(
            Layer("m", "linear", folder="blended", sum_of=("t", "r")),
            Layer("t", "linear", folder="transmission_layer"),
            Layer("r", "linear", folder="reflection_layer"),
            Layer("c", "linear", side=SEARCH_SIZE),
        ),
        source_columns=("t_source", "r_source"),
    ),
    compression_ratio=5,
    crop_columns=(("t_framing.half", "t_framing.yaw_deg"), ("r_framing.half", "r_framing.yaw_deg")),
    title="Reflection removal",
    layer_descriptions={
        "m": "the photo through glass",
        "t": "the transmission",
        "r": "the reflection",
        "c": "a context photo of the reflected scene",
    },
    value_description="linear sRGB in [0, 1], with m = min(t + r, 1); c is 256² at every size",
    target_layers=("t", "r"),
    statistics=(
        RecipeStatistic("SSIM", "the mean similarity of m and t", lambda recipe: recipe["ssim_mean"], "{:.2f}"),
        RecipeStatistic(
            "SSIM deviation", "the standard deviation of the SSIM map", lambda recipe: recipe["ssim_std"], "{:.2f}"
        ),
        RecipeStatistic(
            "Reflection strength",
            "the fraction of m's light that comes from r",
            lambda recipe: recipe["reflection_share"],
            "{:.0%}",
        ),
        RecipeStatistic(
            "White point", "the estimated colour temperature of m", lambda recipe: recipe["white_kelvin"], "{:,.0f} K"
        ),
        RecipeStatistic(
            "Angle",
            "the camera's azimuth from the glass's normal",
            lambda recipe: recipe["glass"]["azimuth_deg"],
            "{:.0f}°",
        ),
        RecipeStatistic(
            "Field of view",
            "the angular width of the square crop",
            lambda recipe: recipe["glass"]["fov_deg"],
            "{:.0f}°",
        ),
        RecipeStatistic(
            "Blur", "the defocus disc's diameter at 256²", lambda recipe: 256 * recipe["glass"]["blur"], "{:.2f} px"
        ),
        RecipeStatistic(
            "Ghost",
            "glass thickness divided by distance; 0 means no ghost",
            lambda recipe: recipe["glass"]["thickness_over_distance"],
            "{:.1%}",
        ),
    ),
    baselines=(  # Kee et al., "Removing Reflections from RAW Photos", tables 1 and 2
        PublishedBaseline("The paper's control", 256, ((21.74, 0.858), (12.48, 0.490))),
        PublishedBaseline("The paper's control", 2048, ((19.50, 0.863), (13.13, 0.645))),
    ),
)
